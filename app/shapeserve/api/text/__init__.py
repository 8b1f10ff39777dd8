"""The routes for text models, in the protocols that their clients already speak."""
