"""DETR, RT-DETRv2, D-FINE and RF-DETR, made of transformers' layers. They predict a set of objects, without NMS."""
