const getElement = (id) => document.getElementById(id);
const settings = JSON.parse(getElement("settings").textContent);
const MAX_RESULTS = 5;

// Fetches a file that is embedded in the page, or else the runtime's pinned copy on the CDN.
async function fetchAsset(name) {
  const response = await (getElement(name)
    ? fetch(`data:;base64,${getElement(name).textContent}`)
    : fetch(settings.cdn + name, { integrity: `sha384-${settings.hashes[name]}` }));
  return new Uint8Array(await response.arrayBuffer());
}

// Returns a function from pixels to the probabilities, and whether the image is unfamiliar.
async function loadModel() {
  await new Promise((resolve) => document.addEventListener("DOMContentLoaded", resolve));
  const names = ["ort.wasm.bundle.min.mjs", "ort-wasm-simd-threaded.wasm", "model"];
  const [script, wasm, model] = await Promise.all(names.map(fetchAsset));
  const ort = await import(URL.createObjectURL(new Blob([script], { type: "text/javascript" })));
  Object.assign(ort.env.wasm, { wasmBinary: wasm, wasmPaths: { wasm: "data:," }, numThreads: 1 });
  const session = await ort.InferenceSession.create(model);
  return async (pixels) => {
    const input = new ort.Tensor("uint8", pixels, [1, ...settings.shape]);
    const { probabilities, unfamiliarity } = await session.run({ pixels: input });
    return { probabilities: probabilities.data, isUnfamiliar: unfamiliarity?.data[0] > 1 };
  };
}

function drawPreview(pixels) {
  const [height, width, channels] = settings.shape;
  const rgba = Uint8ClampedArray.from({ length: height * width * 4 }, (_, i) =>
    i % 4 === 3 ? 255 : pixels[(i >> 2) * channels + ((i % 4) % channels)]);
  Object.assign(getElement("preview"), { width, height })
    .getContext("2d").putImageData(new ImageData(rgba, width), 0, 0);
}

// Replaces all output, so that no part of a previous result remains.
function render({ status = "", isBusy = false, error = "", pixels, probabilities = [], isUnfamiliar = false }) {
  getElement("status").textContent = status;
  getElement("status").classList.toggle("busy", isBusy);
  Object.assign(getElement("error"), { textContent: error, hidden: !error });
  getElement("unfamiliar").hidden = !isUnfamiliar;
  getElement("preview").getContext("2d").reset();
  if (pixels) drawPreview(pixels);
  getElement("results").replaceChildren();
  const ranked = [...probabilities.entries()].sort((x, y) => y[1] - x[1]);
  for (const [index, value] of ranked.slice(0, MAX_RESULTS)) {
    const row = getElement("results").insertRow();
    row.insertCell().textContent = settings.classes[index];
    row.insertCell().textContent = `${(100 * value).toFixed(1)}%`;
    row.insertCell().append(Object.assign(document.createElement("progress"), { value }));
  }
}

const model = loadModel();
let isModelPending = true;
let latestRequest;
let queue = Promise.resolve(); // A session runs one input at a time.

// Renders the result of `task(runModel)`, unless a later request supersedes it.
function submitRequest(busyStatus, task) {
  const request = (latestRequest = Symbol());
  const renderIfLatest = (state) => request === latestRequest && render(state);
  render({ status: isModelPending ? "Loading the model…" : busyStatus, isBusy: true });
  queue = queue.then(() => model).finally(() => (isModelPending = false)).then(
    async (runModel) => {
      renderIfLatest({ status: busyStatus, isBusy: true });
      if (request === latestRequest) renderIfLatest(await task(runModel));
    },
    (error) => renderIfLatest({ error: `The model could not be loaded: ${error.message ?? error}` }),
  );
  return queue;
}

const resetOutput = () => submitRequest("", () => ({ status: "Ready." }));

function classifyImage(name, getImage) {
  return submitRequest(`Classifying ${name}…`, async (runModel) => {
    // Resizing blocks the thread, so the busy state is painted first.
    await new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
    try {
      const image = rasterizeImage(await getImage(), settings.background);
      const pixels = resizeImage(image, settings.shape);
      return { status: `Result for ${name}`, pixels, ...(await runModel(pixels)) };
    } catch (error) {
      return { error: `This browser could not read ${name}: ${error.message ?? error}` };
    }
  });
}

async function classifyFile(file) {
  if (!file) return;
  document.dispatchEvent(new Event("fileselected"));
  await classifyImage(file.name, () => decodeImage(file, settings.whiteLevel));
  getElement("output").scrollIntoView({ block: "nearest" });
}

function consumeFileInput() {
  classifyFile(getElement("file").files[0]);
  getElement("file").value = ""; // Selecting the same file again is then a change.
}

getElement("file").onchange = consumeFileInput;
document.onpaste = (event) => classifyFile(event.clipboardData.files[0]);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  classifyFile(event.dataTransfer.files[0]);
};
resetOutput();
consumeFileInput(); // A file may have been selected before this script ran.
