# A tiny video model from nothing, on two CPU ranks. For your own videos: harness run quickstart data.root=FOLDER
plugins:
  mesh: {sp: 1}                   # 2 splits each clip over the ranks, not each batch
  shard_padding: {split: true}    # so the global batch is `batch_size` either way
  gather_buffer: {buckets: 10, capacity: 64, warmup_steps: 50}
  distvae: {size: 2}
  video: {}

data:
  _target_: harness_plugins.video.OrbitData
  root: ${output_dir}/clips
  frames: 8
  height: 32
  width: 32
  fps: 12
  batch_size: 16
  val_share: 0.06
  eval_frames: 64
  eval_batch_size: 4

model:
  _target_: harness_plugins.video.VideoDiffusion
  vae:
    block_out_channels: [16, 16, 16]
    down_block_types: [DownEncoderBlock2D, DownEncoderBlock2D, DownEncoderBlock2D]
    up_block_types: [UpDecoderBlock2D, UpDecoderBlock2D, UpDecoderBlock2D]
    latent_channels: 4
    norm_num_groups: 4
    mid_block_add_attention: false
    use_quant_conv: false
    use_post_quant_conv: false
    shift_factor: -0.4
    scaling_factor: 2.5
  transformer:
    patch_size: [1, 4, 4]
    in_channels: 4
    out_channels: 4
    num_layers: 2
    num_attention_heads: 4
    attention_head_dim: 24
    ffn_dim: 192
    freq_dim: 32
    text_dim: 8
  block_frames: 2
  flow: {shift: 3, weighting: uniform}
  recycling: {latent_error: total, store_first_block: false}
  optimizer: {lr: 3e-3, betas: [0.9, 0.95], warmup_steps: 30, decay_steps: "${trainer.max_steps}"}
  rollout: {frames: "${data.eval_frames}", given: 4, window: 3, steps: 4, fps: 12, compare: true}

trainer:
  accelerator: cpu
  devices: 2
  max_steps: 800
  gradient_clip_val: 1.0
  log_every_n_steps: 10
  limit_val_batches: 0            # the held-out clips are rolled out by the last stage

stages:
  vae:
    plugins: {mesh: {sp: 1}, gather_buffer: false, distvae: false}
    model:
      _target_: harness_plugins.video.FrameAutoencoder
      vae: ${model.vae}
      optimizer: {lr: 4e-3, betas: [0.9, 0.95], warmup_steps: 20, decay_steps: "${stages.vae.trainer.max_steps}"}
    data: {batch_size: 4}
    trainer: {max_steps: 300}
  encode:
    action: predict
    plugins: {gather_buffer: false}
    model: {_target_: harness_plugins.video.LatentEncoder, vae: "${model.vae}"}
    data:
      _target_: harness_plugins.video.LatentCache
      videos: ${data}
      folder: ${output_dir}/latents
      min_clips: 480
    weights_from: {vae: vae}
  train:
    data: ${stages.encode.data}
    weights_from: {vae: vae}
  sample:
    action: predict
    plugins: {gather_buffer: false, harness_plugins.video.QualityDrift: {}}
    trainer: {limit_predict_batches: 4}
    weights_from: {vae: vae, transformer: train}
