"""A pycaffe script. It writes what it finds to the JSON file that it is given."""

import json
import sys

import caffe
import numpy as np
from caffe import layers as L
from caffe import params as P
from caffe.proto import caffe_pb2
from google.protobuf import text_format

found = {}


def waves(*shape):
    return np.sin(1.3 * np.arange(np.prod(shape))).reshape(shape).astype(np.float32)


def write(path, content):
    with open(path, "w") as file:
        file.write(str(content))
    return path


def fill(net, *names):
    for name in names:
        for blob in net.params[name]:
            blob.data.flat = waves(blob.count) / 3


def own(layer, *bottoms, **more):
    return L.Python(*bottoms, module="tour_layers", layer=layer, **more)


def plain_net():
    n = caffe.NetSpec()
    n.data = L.Input(shape={"dim": [2, 3, 6, 5]})
    n["conv/1"] = L.Convolution(
        n.data, kernel_size=3, num_output=4, param=[{"lr_mult": 0.5}, {"lr_mult": 2.5}]
    )
    n.relu = L.ReLU(n["conv/1"], in_place=True)
    pooled = L.Pooling(n.relu, kernel_size=2, stride=2, pool=P.Pooling.AVE)
    n.fc = L.InnerProduct(pooled, inner_product_param={"num_output": 3})
    n.prob = L.Softmax(n.fc, name="softmax", include={"phase": caffe.TEST})
    n.quiet = L.Silence(n.data, ntop=0)
    message = n.to_proto()
    message.force_backward = True
    found["spec"] = str(message)
    found["unnamed"] = str(L.Concat(*L.Split(L.ReLU(L.Input()), ntop=2), axis=0).to_proto())
    parsed = text_format.Merge(str(message), caffe_pb2.NetParameter())
    found["parsed"] = [layer.type for layer in parsed.layer]

    net = caffe.Net(write("plain.prototxt", message), caffe.TEST)
    fill(net, "conv/1", "fc")
    found["names"] = [net.inputs, net.outputs, net.top_names["relu"], net.bottom_names["fc"]]
    found["type"] = net.layer_dict["softmax"].type
    found["forward"] = net.forward(blobs=["fc"], data=waves(2, 3, 6, 5))["fc"].copy()
    found["backward"] = net.backward(prob=waves(2, 3))["data"].copy()
    net.blobs["conv/1"].data[...] *= -1
    found["part"] = net.forward(start="relu", end="fc")["fc"].copy()
    found["all"] = net.forward_all(data=waves(5, 3, 6, 5))["prob"]
    both = net.forward_backward_all(data=waves(3, 3, 6, 5), prob=waves(3, 3))
    found["both"] = [both[0]["prob"], both[1]["data"]]

    twin = caffe.Net("plain.prototxt", caffe.TEST)
    twin.share_with(net)
    net.params["fc"][1].data[...] += [1, 2, 3]
    twin.blobs["data"].reshape(1, 3, 5, 5)
    twin.reshape()
    found["reshaped"] = list(twin.blobs["conv/1"].shape)
    found["shared"] = twin.forward(data=waves(1, 3, 5, 5))["prob"].copy()

    net.save("plain.caffemodel")
    with open("plain.caffemodel", "rb") as file:
        stored = caffe_pb2.NetParameter.FromString(file.read())
    (fc,) = [layer for layer in stored.layer if layer.name == "fc"]
    found["graph"] = [list(fc.bottom), list(fc.top), fc.inner_product_param.num_output]
    found["stored"] = caffe.io.blobproto_to_array(fc.blobs[0])
    classifier = caffe.Classifier(
        "plain.prototxt", "plain.caffemodel", (9, 8), np.array([1.0, 2, 3]), 0.5, 4, (2, 1, 0)
    )
    found["predicted"] = classifier.predict([abs(waves(7, 12, 3)), abs(waves(20, 6, 3))], False)


def images():
    mean = caffe.proto.caffe_pb2.BlobProto(num=1, channels=3, height=4, width=5)
    mean.data.extend(waves(60).tolist())
    mean.ParseFromString(mean.SerializeToString())
    transformer = caffe.io.Transformer({"data": (1, 3, 4, 5)})
    transformer.set_transpose("data", (2, 0, 1))
    transformer.set_mean("data", caffe.io.blobproto_to_array(mean)[0])
    transformer.set_raw_scale("data", 255)
    transformer.set_channel_swap("data", (2, 0, 1))
    found["preprocessed"] = transformer.preprocess("data", abs(waves(11, 3, 3)))
    found["deprocessed"] = transformer.deprocess("data", found["preprocessed"])
    found["resized"] = [caffe.io.resize_image(waves(5, 4, depth), (3, 7)) for depth in (1, 2)]
    found["crops"] = caffe.io.oversample([waves(4, 5, 1)], (3, 2))
    found["datum"] = caffe.io.datum_to_array(caffe.io.array_to_datum(waves(1, 2, 2), 3))
    listed = caffe.io.arraylist_to_blobprotovector_str([waves(2), waves(1, 3)])
    found["listed"] = caffe.io.blobprotovector_str_to_arraylist(listed)


def training():
    n = caffe.NetSpec()
    n.data, n.label, n.seven = own("Batches", param_str="6", ntop=3)
    n.conv = L.Convolution(n.data, kernel_size=2, num_output=2)
    n.gain = own("Gain", n.conv)
    n.squash = own("Squash", n.gain, in_place=True)
    n.kept = own("Keeper", n.squash, n.seven)
    n.left, n.right = own("Join", n.kept, L.TanH(n.data), in_place=True, ntop=2)
    n.quiet = L.Silence(n.right, ntop=0)
    n.fc = L.InnerProduct(n.left, num_output=3)
    n.some = own("Positive", n.fc, n.label)
    n.wanted = own("Positive", n.label, n.label)
    n.early = own("EarlyLoss", n.fc, n.label, loss_weight=1)
    n.loss = L.EuclideanLoss(n.some, n.wanted, loss_weight=0.5)
    settings = caffe_pb2.SolverParameter(
        net=write("train.prototxt", n.to_proto()),
        test_iter=[2],
        test_interval=2,
        base_lr=0.02,
        momentum=0.9,
        lr_policy="fixed",
        iter_size=2,
        solver_mode=caffe_pb2.SolverParameter.CPU,
    )
    solver = caffe.get_solver(write("solver.prototxt", settings))
    fill(solver.net, "conv", "fc")
    solver.step(5)
    found["trained"] = [solver.net.params[name][0].data for name in ("conv", "gain", "kept", "fc")]
    found["turns"] = [net.layers[0].turn for net in (solver.net, solver.test_nets[0])]
    tested = solver.test_nets[0].forward()
    found["tested"] = [tested[name] for name in ("early", "loss")]


def as_json(array):
    return {"shape": array.shape, "values": np.round(array.astype(float), 7).ravel().tolist()}


if __name__ == "__main__":
    plain_net()
    images()
    training()
    with open(sys.argv[1], "w") as file:
        json.dump(found, file, default=as_json)
