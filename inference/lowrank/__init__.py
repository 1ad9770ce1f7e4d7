"""What completion and PCA share: observed entries and batched regressions."""
