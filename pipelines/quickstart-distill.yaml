# The quickstart's model, distilled to one step. Writes few-steps.png and few-steps.md into the run folder.
extends: quickstart

plugins: {distvae: false}

from_no_frames: &from_no_frames {frames: 32, given: 0, window: 3, fps: 12, compare: false}
videos: 256       # for each model and each of three seeds
study: &study
  _target_: harness_plugins.video.FewStepStudy
  size: ["${data.height}", "${data.width}"]
  videos: ${videos}

stages:
  sample: false

  teacher:            # the causal model, tuned to see a whole clip at once
    plugins: {gather_buffer: false}
    model:
      _target_: harness_plugins.video.VideoFinetune
      vae: ${model.vae}
      transformer: ${model.transformer}
      flow: ${model.flow}
      optimizer: {lr: 2e-3, betas: [0.9, 0.95], warmup_steps: 30, decay_steps: "${stages.teacher.trainer.max_steps}"}
      rollout: {fps: "${data.fps}"}
    data: ${stages.encode.data}
    trainer: {max_steps: 2400}
    weights_from: {vae: vae, transformer: train}
  distill:
    plugins: {gather_buffer: false, ema: {decay: 0.95}}
    model:
      _target_: harness_plugins.video.VideoDistillation
      vae: ${model.vae}
      transformer: ${model.transformer}
      block_frames: ${model.block_frames}
      flow: ${model.flow}
      teacher: {attention: bidirectional, guidance: 1}
      scored_frames: 8
      longest_rollout: 16
      critic_updates: 3
      optimizer: {lr: 1e-4, betas: [0, 0.99]}
      critic_optimizer: {lr: 3e-4, betas: [0, 0.99]}
      rollout: {<<: *from_no_frames, steps: 1}
    data: ${stages.encode.data}
    trainer: {max_steps: 500, gradient_clip_val: null}
    weights_from: {vae: vae, transformer: train, teacher: teacher}

  base:
    action: predict
    plugins: {gather_buffer: false}
    model: {rollout: *from_no_frames}
    trainer: {limit_predict_batches: 1, callbacks: [{<<: *study, steps: [1, 4, 16]}]}
    weights_from: {vae: vae, transformer: train}
  student:
    action: predict
    plugins: {gather_buffer: false}
    model: ${stages.distill.model}
    trainer: {limit_predict_batches: 1, callbacks: [{<<: *study, steps: [1]}]}
    weights_from: {vae: vae, transformer: "distill:ema"}
