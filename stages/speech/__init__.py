"""Speech on the LLM engine: a talker turns the thinker's rows into codes, and a vocoder those into sound."""
