from ..form import Form

FORMS: tuple[Form, ...] = ()
