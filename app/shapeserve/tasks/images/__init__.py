"""Image models: the pixels that their own libraries make of a photo, and their labels."""
