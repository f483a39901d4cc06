"""msprof's database, and the frameworks', which add their own tables to it."""

from collections.abc import Iterator

from ...store.problems import Damage
from ..common.sql import Tables
from ..file_format import Content, Database, Target
from ..memory.database import read_database as read_memory
from .device_tables import read_device
from .framework_tables import read_framework


def read_database(target: Target, database: Database) -> Iterator[None]:
    tables = Tables(target, database)
    if "STRING_IDS" not in tables.names:
        found = ", ".join(sorted(tables.names)[:10]) or "none"
        target.report(database.name, 0, f"it has no STRING_IDS table; its tables are: {found}", Damage.UNKNOWN_LAYOUT)
        return
    if Content.HOST in target.contents:
        yield from read_framework(target, tables)
    if Content.DEVICE in target.contents:
        yield from read_device(target, tables)
    yield from read_memory(target, tables)
    ranks = [rank for rows in tables.integers("RANK_DEVICE_MAP", rank="rankId") for rank in rows["rank"].tolist()]
    if len(set(ranks)) == 1 and ranks[0] >= 0:
        target.staging.rank = ranks[0]
    if "hostName" in tables.columns("HOST_INFO"):
        host = database.connection.execute("SELECT hostName FROM HOST_INFO").fetchone()
        target.staging.worker = str(host[0])[:200] if host and host[0] else None
    if "mindspore" in database.name.lower():
        target.staging.framework = "mindspore"
