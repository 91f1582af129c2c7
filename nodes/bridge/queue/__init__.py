"""Running the next prompts' samplings beside the current one's."""
