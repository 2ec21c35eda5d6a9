"""What every source implements, and what a read is given."""

from jaxbatch._sources.interface.cache import READS_IN_FLIGHT, ChunkCache, Extents, LeafCache
from jaxbatch._sources.interface.records import Fetched, RecordSource
from jaxbatch._sources.interface.source import LeafError, Request, Source, naming, read_all, shrunk
from jaxbatch._sources.interface.spec import Chunking, RowType, Spec, check_side_by_side
