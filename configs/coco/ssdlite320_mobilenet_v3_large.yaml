# torchvision's recipe for SSDlite, from its reference scripts.
# torchvision reports box AP 21.3 on val2017. Not reproduced here.
# It trains from scratch. Batch norm sees the whole batch, whereas in torchvision it sees each GPU's 24 images.
tpu: v5e-8
model:
  name: ssdlite320_mobilenet_v3_large
augment:
  iou_crop: true
train:
  batch_size: 192
  epochs: 660
  eval_every: 20
optimizer:
  lr: 0.15
  weight_decay: 0.00004
schedule:
  warmup_steps: 615
  decay: cosine
