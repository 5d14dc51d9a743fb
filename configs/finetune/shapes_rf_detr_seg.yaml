# A very small RF-DETR-Seg for the demo's shapes. It trains from scratch, so it downloads nothing.
model:
  name: rf_detr_seg
  options:
    min_size: 64
    architecture:
      backbone_config:
        {hidden_size: 48, num_hidden_layers: 2, num_attention_heads: 2, out_indices: [1, 2], image_size: 64, patch_size: 8, num_windows: 1}
      d_model: 32
      c2f_num_blocks: 1
      decoder_layers: 2
      decoder_ffn_dim: 64
      decoder_self_attention_heads: 2
      decoder_cross_attention_heads: 4
      decoder_n_points: 2
      num_queries: 12
      group_detr: 3
      intermediate_size: 64
      mask_point_sample_ratio: 4
      dropout: 0.0
augment: {vertical_flip: 0.5, shift: 0.1}
train: {batch_size: 8, epochs: 100, eval_every: 25}
optimizer: {lr: 0.002, ema: 0}
schedule: {warmup_steps: 50}
