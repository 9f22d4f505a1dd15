"""`omnistage bench`: the product's figures, taken at an HTTP client."""
