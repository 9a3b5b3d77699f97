"""Pictures of what checkpoints detect, and of what their feature maps hold."""
