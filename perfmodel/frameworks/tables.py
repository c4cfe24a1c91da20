"""The conventions that only recommenders use."""

from perfmodel.config import Config


class TableConventions(Config):
    """How a framework looks up, exchanges and updates embedding tables."""

    overlaps_exchange: bool = True
    pipelines_batches: bool = False  # so the exchange also has the interaction to hide under
    sends_table_dtype: bool = False  # pooled vectors are narrowed only after the exchange
    distributes_ids: bool = True  # else each rank reads its tables' ids for the whole batch
    fuses_table_update: bool = True  # one kernel merges repeated ids and applies the optimizer
    rows_on_some_ranks: bool = False  # a table that is cut by row need not be on all
    centralised: tuple[str, ...] = ()  # modules that one rank runs for the whole batch
