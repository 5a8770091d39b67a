"""`harness generate`: one video from one line, made by a pipeline of one `predict` stage."""
