from ...output import Writer

WRITERS: tuple[Writer, ...] = ()
