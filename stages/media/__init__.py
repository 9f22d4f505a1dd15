"""Decoding of pictures and sound. Content decides the type, never a name."""
