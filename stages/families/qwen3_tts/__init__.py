"""Qwen3-TTS, which is a voice and no thinker. transformers lacks it, so its reference is the `qwen-tts` package."""
