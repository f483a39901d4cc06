"""What each collective spent its time on, and what went over each link."""

from ...writing.output import Writer
from .matrix import write_matrix
from .times import write_times

WRITERS = Writer("communication", write_times), Writer("communication_matrix", write_matrix)
