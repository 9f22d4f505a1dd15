"""Between text and tokens: chat templates, prompt assembly, and the text of a reply."""
