from .classifiers import MLP as MLP
from .classifiers import Classifier as Classifier
from .classifiers import PaperCNN as PaperCNN
from .classifiers import TableEnsemble as TableEnsemble
from .classifiers import TableMLP as TableMLP
from .pretrained import FeatureClassifier as FeatureClassifier
from .pretrained import PretrainedClassifier as PretrainedClassifier
from .pretrained import TorchvisionClassifier as TorchvisionClassifier
