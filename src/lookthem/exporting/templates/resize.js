// Converts RGBA bytes to the model's input. Canvas scaling differs between browsers, so this
// repeats Pillow's arithmetic, including its rounding.

const FIXED_POINT_ONE = 2 ** 22; // Filter weights are fixed-point numbers.

// Scale the middle axis of [outer, length, inner] bytes to `size`, with a triangle filter.
function resizeAxis(source, outer, length, inner, size) {
  if (size === length) return source;
  const result = new Uint8ClampedArray(outer * size * inner);
  const step = length / size;
  const radius = Math.max(step, 1);
  for (let i = 0; i < size; i++) {
    const center = (i + 0.5) * step;
    const first = Math.max(0, Math.round(center - radius));
    const count = Math.min(length, Math.round(center + radius)) - first;
    const triangle = Array.from({ length: count }, (_, k) =>
      Math.max(0, 1 - Math.abs(first + k + 0.5 - center) / radius));
    const total = triangle.reduce((sum, weight) => sum + weight);
    const weights = Int32Array.from(triangle, (weight) => Math.round((weight / total) * FIXED_POINT_ONE));
    for (let o = 0; o < outer; o++) {
      for (let n = 0; n < inner; n++) {
        const start = (o * length + first) * inner + n;
        let sum = 0;
        for (let k = 0; k < count; k++) sum += source[start + k * inner] * weights[k];
        result[(o * size + i) * inner + n] = Math.round(sum / FIXED_POINT_ONE);
      }
    }
  }
  return result;
}

// Converts an opaque ImageData to [height, width, channels] bytes.
function resizeImage(image, [height, width, channels]) {
  const rgba = image.data;
  const pixels = new Uint8ClampedArray((rgba.length / 4) * channels);
  for (let from = 0, to = 0; from < rgba.length; from += 4) {
    if (channels === 1) {
      pixels[to++] = (19595 * rgba[from] + 38470 * rgba[from + 1] + 7471 * rgba[from + 2] + 32768) >> 16;
    } else {
      for (let c = 0; c < 3; c++) pixels[to++] = rgba[from + c];
    }
  }
  // Each pass rounds, so their order matters. Pillow starts with the height if it shrinks far more.
  if (image.height - height > 2 * Math.max(image.width - width, 0)) {
    const resizedRows = resizeAxis(pixels, 1, image.height, image.width * channels, height);
    return new Uint8Array(resizeAxis(resizedRows, height, image.width, channels, width));
  }
  const resizedColumns = resizeAxis(pixels, image.height, image.width, channels, width);
  return new Uint8Array(resizeAxis(resizedColumns, 1, image.height, width * channels, height));
}
