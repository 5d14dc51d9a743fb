# Fine-tunes DETR-R50 from its COCO weights, at its original image size and with 8 images per chip.
tpu: v5e-8
model:
  name: detr
  weights: hf://facebook/detr-resnet-50
train:
  batch_size: 64
  epochs: 50
