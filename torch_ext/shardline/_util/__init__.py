"""Small tools that know nothing about training."""
