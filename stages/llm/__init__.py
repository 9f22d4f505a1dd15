"""The LLM engine. It is given finished prompts, and knows nothing of pictures or sound."""
