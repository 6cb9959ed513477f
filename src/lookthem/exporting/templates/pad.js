// A drawn digit is framed as MNIST's were: it fills 20 pixels of 28, centered by mass.
const pad = getElement("pad");
const FRAME_SCALE = 28 / 20;
const STROKE_FRACTION = 0.09; // The stroke width as a fraction of the frame, at any drawing size.
let strokes = [];
let activePointerId = null;

function drawStrokes(context, lineWidth, strokeStyle) {
  Object.assign(context, { lineWidth, strokeStyle, lineCap: "round", lineJoin: "round" });
  for (const stroke of strokes) {
    context.beginPath();
    context.moveTo(...stroke[0]);
    for (const point of stroke) context.lineTo(...point);
    context.stroke();
  }
}

function renderNormalizedDigit() {
  const points = strokes.flat();
  const extent = (values) => Math.max(...values) - Math.min(...values);
  const span = Math.max(10, ...[0, 1].map((axis) => extent(points.map((point) => point[axis]))));
  const frameSize = (span * FRAME_SCALE) / (1 - STROKE_FRACTION * FRAME_SCALE);
  const segments = strokes.flatMap((stroke) => stroke.map((to, i) => {
    const from = stroke[Math.max(i - 1, 0)];
    return { from, to, mass: 1e-3 + Math.hypot(to[0] - from[0], to[1] - from[1]) };
  }));
  const sum = (term) => segments.reduce((total, s) => total + s.mass * term(s), 0);
  const [x, y] = [0, 1].map((axis) => sum((s) => (s.from[axis] + s.to[axis]) / 2) / sum(() => 1));

  const canvas = new OffscreenCanvas(pad.width, pad.width);
  const context = canvas.getContext("2d");
  const [background, foreground] = settings.darkBackground ? ["black", "white"] : ["white", "black"];
  context.fillStyle = background;
  context.fillRect(0, 0, pad.width, pad.width);
  context.scale(pad.width / frameSize, pad.width / frameSize);
  context.translate(frameSize / 2 - x, frameSize / 2 - y);
  drawStrokes(context, STROKE_FRACTION * frameSize, foreground);
  return canvas;
}

function extendStroke(event) {
  strokes.at(-1).push([event.offsetX, event.offsetY]);
  drawStrokes(pad.getContext("2d"), 14, "#1c2430");
}

function clearPad() {
  strokes = [];
  activePointerId = null;
  pad.getContext("2d").reset();
}

pad.onpointerdown = (event) => {
  if (activePointerId !== null || event.button !== 0 || event.ctrlKey) return;
  if (!strokes.length) resetOutput();
  activePointerId = event.pointerId;
  pad.setPointerCapture(activePointerId);
  strokes.push([]);
  extendStroke(event);
};
pad.onpointermove = (event) => {
  if (event.pointerId === activePointerId) extendStroke(event);
};
pad.onpointerup = pad.onpointercancel = pad.onlostpointercapture = (event) => {
  if (event.pointerId !== activePointerId) return;
  activePointerId = null;
  const image = renderNormalizedDigit();
  classifyImage("your drawing", () => ({ image }));
};
// A touch browser fires no click for a tap that follows a fast stroke, or that occurs during one.
getElement("clear").onpointerdown = getElement("clear").onclick = (event) => {
  if (event.button !== 0) return;
  clearPad();
  resetOutput();
};
document.addEventListener("fileselected", clearPad);
