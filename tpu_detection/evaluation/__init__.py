"""COCO metrics, pictures and the report."""
