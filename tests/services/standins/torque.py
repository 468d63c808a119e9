"""Torque's qsub, qselect, qstat and qdel."""

from functools import partial

from . import pbs

PROGRAMS, FAILURE, id_of = pbs.PROGRAMS, pbs.FAILURE, pbs.id_of
MESSAGES = pbs.MESSAGES | {
    "array": "qsub: submit error (Bad Job Array Request MSG=Requested array size too large)",
    "full": "qsub: submit error (Maximum number of jobs already in queue for user)",
}
qsub, qselect, qstat, qdel = (partial(getattr(pbs, program), torque=True) for program in PROGRAMS)
