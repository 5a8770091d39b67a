"""Distillation to a few steps: the student's own rollouts, its teacher and critic, and the two losses."""
