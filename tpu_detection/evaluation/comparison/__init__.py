"""Tell how several models differ on the same images, and how surely."""
