"""The peak memory of every command and estimator under one limit, measured from outside."""
