"""Model files: their containers, their quantised formats, and the LoRAs that change them."""
