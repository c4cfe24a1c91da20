"""One module for each family of parts. Importing the package registers their lowerings."""

from perfmodel.lowering.parts import attention as attention
from perfmodel.lowering.parts import captured as captured
from perfmodel.lowering.parts import elementwise as elementwise
from perfmodel.lowering.parts import embedding as embedding
from perfmodel.lowering.parts import linear as linear
from perfmodel.lowering.parts import routing as routing
from perfmodel.lowering.parts import scan as scan
from perfmodel.lowering.parts import sparse as sparse
