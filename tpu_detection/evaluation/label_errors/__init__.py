"""Find, picture and list the labels that a model disputes."""
