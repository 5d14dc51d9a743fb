# Fine-tunes DETR-R50 from its COCO weights, at its own size and with 8 images a chip.
tpu: v5e-8
model:
  name: detr
  weights: hf://facebook/detr-resnet-50
train:
  batch_size: 64
  epochs: 50
