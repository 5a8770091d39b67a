# All of Wan 2.2 TI2V 5B on 16-second clips, on nodes of 8 GPUs: harness run wan-5b data.root=FOLDER trainer.num_nodes=4
plugins:
  mesh: {sp: 4, fsdp: 8, param_dtype: bfloat16}    # sharded within a node, and replicated over nodes
  gather_buffer:
    by_position: true
    share: node
    storage: int8
    expect: {shape: [48, 8, 44, 80], dtype: bfloat16, buffers: 2, positions: 12}
  distvae: {}
  ema: {decay: 0.99, evaluate: true}
  video: {}

data:
  _target_: harness_plugins.video.VideoData
  root: clips
  frames: 381         # 96 latent frames of 48 x 44 x 80
  min_frames: 61
  height: 704
  width: 1280
  fps: 24
  num_workers: 2
  val_share: 0.01

model:
  _target_: harness_plugins.video.VideoDiffusion
  pretrained: Wan-AI/Wan2.2-TI2V-5B-Diffusers
  block_frames: 8
  activation_checkpointing: true
  image_share: 0.5
  optimizer: {lr: 1e-5, warmup_steps: 50}
  rollout:
    frames: 1441
    given: 1
    window: 4
    sinks: 8
    scheduler: unipc
    steps: 30
    guidance: 5
    negative_prompt: overexposed, static, blurred details, subtitles, worst quality, JPEG artifacts, deformed
    fps: 24

trainer:
  devices: 8
  precision: bf16-mixed
  max_steps: 2000
  gradient_clip_val: 1.0
  log_every_n_steps: 5
  check_val_every_n_epoch: null
  val_check_interval: 500
  num_sanity_val_steps: 0

checkpoint: {every_n_steps: 100}
guard: {timeout: 1800}

stages:
  encode:
    action: predict
    plugins: {mesh: {wrap: [UMT5Block]}, gather_buffer: false, ema: false}
    model: {_target_: harness_plugins.video.LatentEncoder, pretrained: "${model.pretrained}"}
    data:
      _target_: harness_plugins.video.LatentCache
      videos: ${data}
      folder: runs/${name}-latents      # shared by all nodes, and outside of the run folder so that --fresh reuses it
      prompts: ["${model.rollout.negative_prompt}"]
  train:
    data: ${stages.encode.data}
  sample:             # from the first frames and captions of the held-out clips
    action: predict
    plugins:
      mesh: {wrap: [WanTransformerBlock, UMT5Block]}
      gather_buffer: false
      ema: false
      harness_plugins.video.QualityDrift: {}
    trainer: {limit_predict_batches: 1}    # one clip on each replica
    weights_from: {transformer: "train:ema"}
