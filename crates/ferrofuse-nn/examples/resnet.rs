//! ResNet-18 with trained weights, which prints the five likeliest ImageNet classes of a JPEG image.
//!
//! ```sh
//! hf download timm/resnet18.a1_in1k model.safetensors --local-dir resnet18
//! cargo run --release -p ferrofuse-nn --example resnet -- resnet18 photo.jpg
//! ```

use std::error::Error;
use std::io::Cursor;

use ferrofuse::{Array, ConvOptions, DType, s};
use ferrofuse_nn::activations::relu;
use ferrofuse_nn::{BatchNorm, Conv2d, Linear, Module, Pool, Sequential};

const SIDE: usize = 224;

fn conv(inputs: usize, outputs: usize, taps: usize, stride: usize, dtype: DType) -> Conv2d {
    let options = ConvOptions::new().stride([stride; 2]).padding([taps / 2; 2]);
    Conv2d::zeros(inputs, outputs, [taps; 2], false, dtype).options(options)
}

fn norm(channels: usize, dtype: DType) -> BatchNorm {
    BatchNorm::new(channels, 1e-5, 0.1, dtype)
}

#[derive(Clone, Module)]
struct Block {
    conv1: Conv2d,
    bn1: BatchNorm,
    conv2: Conv2d,
    bn2: BatchNorm,
    downsample: Sequential,
}

impl Block {
    /// A block that widens also halves the height and the width.
    fn new(inputs: usize, outputs: usize, dtype: DType) -> Block {
        let stride = outputs / inputs;
        let shortcut = || Sequential::new().then(conv(inputs, outputs, 1, stride, dtype)).then(norm(outputs, dtype));
        Block {
            conv1: conv(inputs, outputs, 3, stride, dtype),
            bn1: norm(outputs, dtype),
            conv2: conv(outputs, outputs, 3, 1, dtype),
            bn2: norm(outputs, dtype),
            downsample: if stride > 1 { shortcut() } else { Sequential::new() },
        }
    }

    fn forward(&self, x: &Array) -> Array {
        let hidden = relu(&self.bn1.forward(&self.conv1.forward(x)));
        relu(&(self.bn2.forward(&self.conv2.forward(&hidden)) + self.downsample.forward(x)))
    }
}

/// ResNet-18, with the names of torchvision's and timm's checkpoints.
#[derive(Clone, Module)]
pub struct ResNet {
    conv1: Conv2d,
    bn1: BatchNorm,
    layer1: Vec<Block>,
    layer2: Vec<Block>,
    layer3: Vec<Block>,
    layer4: Vec<Block>,
    fc: Linear,
}

impl ResNet {
    /// The network, to load parameters into.
    pub fn new(dtype: DType) -> ResNet {
        let layer = |inputs, outputs| vec![Block::new(inputs, outputs, dtype), Block::new(outputs, outputs, dtype)];
        ResNet {
            conv1: conv(3, 64, 7, 2, dtype),
            bn1: norm(64, dtype),
            layer1: layer(64, 64),
            layer2: layer(64, 128),
            layer3: layer(128, 256),
            layer4: layer(256, 512),
            fc: Linear::zeros(512, 1000, true, dtype),
        }
    }

    /// From `[batch, height, width, 3]` to `[batch, 1000]`.
    pub fn forward(&self, images: &Array) -> Array {
        let stem = relu(&self.bn1.forward(&self.conv1.forward(images)));
        let pooled = Pool::max([3, 3]).stride([2, 2]).padding([1, 1]).forward(&stem);
        let blocks = [&self.layer1, &self.layer2, &self.layer3, &self.layer4].into_iter().flatten();
        self.fc.forward(&blocks.fold(pooled, |x, block| block.forward(&x)).mean([1, 2]))
    }
}

/// The middle square of a JPEG file as `[1, SIDE, SIDE, 3]`, normalised as ImageNet's images were in training.
fn read_image(path: &str) -> Result<Array, Box<dyn Error>> {
    let mut decoder = zune_jpeg::JpegDecoder::new(Cursor::new(std::fs::read(path)?));
    let pixels = decoder.decode()?;
    let (width, height) = decoder.dimensions().ok_or("the image has no size")?;
    let side = width.min(height);
    let (top, left) = ((height - side) / 2, (width - side) / 2);
    let square = Array::from_slice(&pixels, &[height, width, 3]).slice(s![top..top + side, left..left + side]);

    // Bilinear resizing with antialiasing, as one matrix for both axes.
    let (centers, scale) = (|count| Array::arange(count).astype(DType::F32) + 0.5, side as f64 / SIDE as f64);
    let weights = (1.0 - (centers(SIDE).expand_dims(1) * scale - centers(side)).abs() / scale.max(1.0)).maximum(0);
    let resize = &weights / weights.sum_keepdims(1);
    let image = resize.matmul(&square.moveaxis(2, 0)).matmul(&resize.t()).moveaxis(0, 2) / 255.0;
    Ok(((image - Array::from([0.485f32, 0.456, 0.406])) / Array::from([0.229f32, 0.224, 0.225])).expand_dims(0))
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, weights, photo] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: resnet WEIGHTS IMAGE.jpg".into());
    };
    let mut model = ResNet::new(DType::F32);
    model.load_pretrained(weights)?.require_complete()?;
    let image = read_image(photo).map_err(|error| format!("{photo}: {error}"))?;
    let (probabilities, classes) = model.forward(&image).softmax(-1).topk(5, -1);
    for (class, probability) in classes.to_vec::<i32>()?.into_iter().zip(probabilities.to_vec::<f32>()?) {
        println!("class {class}: {probability:.4}");
    }
    Ok(())
}
