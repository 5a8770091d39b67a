# Videos from a LongLive 2.0 checkpoint, sampled as its inference.yaml does: harness run longlive model.start_from=FILE
plugins:
  video: {}

data:
  _target_: harness_plugins.video.PromptData
  source: prompts.txt
  height: 704
  width: 1280
  shot_frames: 128    # 4 blocks

model:
  _target_: harness_plugins.video.VideoDiffusion
  pretrained: Wan-AI/Wan2.2-TI2V-5B-Diffusers
  start_from: longlive.pt
  block_frames: 8
  flow: {shift: 5}
  rollout:
    frames: 509       # 128 latent frames
    window: 2         # with the sinks and the block itself, 32 latent frames
    sinks: 8
    sink_positions: absolute
    shot_sinks: 8
    shot_offset: 8
    cut_prefix: "The scene transitions. "
    scheduler: wan_unipc
    steps: 4
    fps: 24

trainer:
  devices: 1
  precision: bf16-mixed

stages:
  sample: {action: predict}
