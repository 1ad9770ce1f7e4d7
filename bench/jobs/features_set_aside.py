"""As `features_public`, on graphs that were first tried after the defaults had been chosen."""

from bench.jobs.features_public import contenders
from bench.jobs.features_public import prepare as prepare
from bench.quality import SET_ASIDE

TITLE = "Node features of the public graphs that were set aside, in CPU seconds"
CONTENDERS = contenders(SET_ASIDE)
