"""Well-known networks, written on tracejit's public interface.

model = MODELS["yolov2"]
parameters, statistics = model.initialise(seed=0)
x, targets = model.random_batch(2)
y = tracejit.compile(model.forward)(*tracejit.freeze((parameters, statistics)), x)
loss, gradients = tracejit.value_and_grad(model.loss)(parameters, statistics, x, targets)
"""

from functools import partial

from .autoencoder import tied_autoencoder
from .darknet import darknet19, yolov2
from .densenet import dense_encoder
from .inception import inception_v4
from .layers import Model
from .resnet import imagenet_resnet, tinyflow_resnet
from .vgg import vgg16

# Each with its published input size.
MODELS = {
    "darknet19": Model(darknet19, (3, 416, 416)),
    "yolov2": Model(yolov2, (3, 416, 416), classifier=False),
    "dense_encoder": Model(dense_encoder, (1, 28, 28), classifier=False),
    "vgg16": Model(vgg16, (3, 224, 224), classifier=False),
    "inception_v4": Model(inception_v4, (3, 299, 299)),
    "resnet50": Model(partial(tinyflow_resnet, depth=50), (3, 230, 230)),
    "resnet152": Model(partial(tinyflow_resnet, depth=152), (3, 230, 230)),
    "autoencoder": Model(tied_autoencoder, (1, 28, 28), classifier=False),
    "imagenet_resnet18": Model(partial(imagenet_resnet, depth=18), (3, 224, 224)),
    "imagenet_resnet50": Model(partial(imagenet_resnet, depth=50), (3, 224, 224)),
}
