// Decodes an image file as `predict` does. Browsers differ from it, and from each other, in the
// metadata that they apply, so that metadata is removed or applied here.

const FULL_SCALE = 65535;
const ORIENTATION_TAG = 0x0112;
const IGNORED_PNG_CHUNKS = ["gAMA", "cHRM", "cICP", "sRGB", "eXIf"];
const PNG_CHANNELS = { 0: 1, 2: 3, 4: 2, 6: 4 }; // By color type.

const decodeText = (bytes) => new TextDecoder("latin1").decode(bytes);
const getView = (bytes) => new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);

// Returns a bitmap in sRGB, and the EXIF orientation that remains to be applied to it.
async function decodeImage(file, whiteLevel) {
  const bytes = new Uint8Array(await file.arrayBuffer());
  const header = decodeText(bytes.subarray(0, 1 << 18));
  let source = new Blob([bytes], { type: file.type });
  let exif;
  if (header.startsWith("PNG", 1)) {
    const chunks = listChunks(bytes, true);
    const isGray = !(bytes[25] & 2);
    const isUsed = ({ type }) => !IGNORED_PNG_CHUNKS.includes(type) && !(isGray && type === "iCCP");
    const used = chunks.filter(isUsed);
    exif = chunks.find(({ type }) => type === "eXIf");
    source = bytes[24] === 16 && whiteLevel !== FULL_SCALE
      ? await decode16BitPng(used, whiteLevel)
      : new Blob([bytes.subarray(0, 8), ...used.map((chunk) => chunk.bytes)]);
  } else if (header.startsWith("WEBP", 8)) {
    exif = listChunks(bytes, false).find(({ type }) => type === "EXIF");
    exif?.bytes.set(new TextEncoder().encode("JUNK")); // Decoders skip unknown chunks.
    source = new Blob([bytes]);
  }
  const hasGrayProfile = header.includes("GRAYXYZ ");
  const colorSpaceConversion = hasGrayProfile ? "none" : "default";
  const image = await createImageBitmap(source, { colorSpaceConversion });
  return { image, orientation: exif ? readOrientation(exif.data) : 1 };
}

// A PNG chunk is its length, type, data and CRC. A WebP chunk is its type, length and padded data.
function listChunks(bytes, isPng) {
  const chunks = [];
  for (let start = isPng ? 8 : 12; start + 8 <= bytes.length; ) {
    const [lengthOffset, typeOffset] = isPng ? [start, start + 4] : [start + 4, start];
    const length = getView(bytes).getUint32(lengthOffset, !isPng);
    const end = start + 8 + length + (isPng ? 4 : length % 2);
    chunks.push({
      type: decodeText(bytes.subarray(typeOffset, typeOffset + 4)),
      data: bytes.subarray(start + 8, start + 8 + length),
      bytes: bytes.subarray(start, end),
    });
    start = end;
  }
  return chunks;
}

function readOrientation(exif) {
  const view = getView(exif.subarray(decodeText(exif.subarray(0, 4)) === "Exif" ? 6 : 0));
  try {
    const isLittleEndian = view.getUint16(0) === 0x4949;
    const directory = view.getUint32(4, isLittleEndian);
    for (let i = 0; i < view.getUint16(directory, isLittleEndian); i++) {
      const entry = directory + 2 + 12 * i;
      if (view.getUint16(entry, isLittleEndian) === ORIENTATION_TAG) {
        return view.getUint16(entry + 8, isLittleEndian);
      }
    }
  } catch {
    // Corrupt metadata does not affect the pixels.
  }
  return 1;
}

// A browser keeps only the high byte of each sample, which leaves 4 levels of a 10-bit image.
async function decode16BitPng(chunks, whiteLevel) {
  const header = getView(chunks[0].data);
  const [width, height] = [header.getUint32(0), header.getUint32(4)];
  if (header.getUint8(12) || chunks.some(({ type }) => type === "tRNS" || type === "iCCP")) {
    throw new Error("a 16-bit PNG must have no interlacing, color key or color profile");
  }
  const compressed = new Blob(chunks.filter(({ type }) => type === "IDAT").map(({ data }) => data));
  const stream = compressed.stream().pipeThrough(new DecompressionStream("deflate"));
  const data = new Uint8Array(await new Response(stream).arrayBuffer());
  const channels = PNG_CHANNELS[header.getUint8(9)];
  const stride = 1 + 2 * channels * width;
  if (data.length < stride * height) throw new Error("the file is truncated");
  unfilterPngRows(data, stride, 2 * channels);

  const result = new ImageData(width, height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    const start = Math.floor(pixel / width) * stride + 1 + (pixel % width) * 2 * channels;
    for (let channel = 0; channel < 3; channel++) {
      const offset = start + (channels < 3 ? 0 : 2 * channel);
      result.data[4 * pixel + channel] = ((256 * data[offset] + data[offset + 1]) * 255) / whiteLevel;
    }
    result.data[4 * pixel + 3] = channels % 2 ? 255 : data[start + 2 * channels - 2];
  }
  return result;
}

// Reverses, in place, the filter that the first byte of each row names.
function unfilterPngRows(data, stride, pixelBytes) {
  for (let row = 0; row < data.length; row += stride) {
    for (let i = row + 1; i < row + stride; i++) {
      const hasLeft = i - row > pixelBytes;
      const left = hasLeft ? data[i - pixelBytes] : 0;
      const up = row ? data[i - stride] : 0;
      const corner = hasLeft && row ? data[i - stride - pixelBytes] : 0;
      const distance = (value) => Math.abs(left + up - corner - value);
      const paeth = [left, up, corner].reduce((a, b) => (distance(b) < distance(a) ? b : a));
      data[i] += [0, left, up, (left + up) >> 1, paeth][data[row]];
    }
  }
}

// The RGBA bytes of a decoded image, upright and composited on a gray `background` level.
function rasterizeImage({ image, orientation }, background) {
  const { width, height } = image;
  const transform = {
    2: [-1, 0, 0, 1, width, 0],
    3: [-1, 0, 0, -1, width, height],
    4: [1, 0, 0, -1, 0, height],
    5: [0, 1, 1, 0, 0, 0],
    6: [0, 1, -1, 0, height, 0],
    7: [0, -1, -1, 0, height, width],
    8: [0, -1, 1, 0, 0, width],
  }[orientation] ?? [1, 0, 0, 1, 0, 0];
  const size = transform[0] ? [width, height] : [height, width];
  const context = new OffscreenCanvas(...size).getContext("2d", { willReadFrequently: true });
  context.fillStyle = `rgb(${background} ${background} ${background})`;
  context.fillRect(0, 0, ...size);
  context.setTransform(...transform);
  context.drawImage(image, 0, 0);
  return context.getImageData(0, 0, ...size);
}
