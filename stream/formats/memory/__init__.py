from ..form import Form

RAW_FORMS: tuple[Form, ...] = ()
EXPORTED_FORMS: tuple[Form, ...] = ()
