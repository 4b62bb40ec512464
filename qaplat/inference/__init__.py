"""From a trained model and text to ranked answers."""
