// The image that is painted on: its zoom, the pointer, and the marks. Points are in the file's own pixels.
import { $ } from "./elements.js";

const MOST_CANVAS_PIXELS = 2048 * 2048;
const LARGEST_PIXEL = 32; // on the screen
const CRISP_PIXEL = 3; // from this size on, pixels are shown as squares
const ZOOM_PER_WHEEL_PIXEL = 0.002;

export class Surface {
  diameter = 10; // of the brush, on the screen
  #width = 1;
  #height = 1;
  #view = { scale: 1, x: 0, y: 0 };
  #fitted = true; // the whole image shows
  #pointer = null;
  #stroke = null; // under way
  #dragging = false;
  #holdsSpace = false;

  // `begin` gives what a new stroke starts from, with its `colour`, or null if nothing may be painted now.
  constructor(begin, onStroke) {
    const stage = $("stage");
    stage.addEventListener("pointerdown", (event) => {
      if (this.busy) return;
      stage.setPointerCapture(event.pointerId);
      this.#pointer = this.#placeOf(event);
      this.#dragging = event.button !== 0 || this.#holdsSpace;
      const start = this.#dragging ? null : begin();
      if (!start) return;
      const radius = Math.max(0.5, this.diameter / 2 / this.#view.scale);
      this.#stroke = { ...start, radius, points: [this.#inImage(this.#pointer)] };
      this.#draw(this.#stroke);
    });
    stage.addEventListener("pointermove", (event) => event.isPrimary && this.#move(this.#placeOf(event)));
    for (const end of ["pointerup", "pointercancel"]) {
      stage.addEventListener(end, () => {
        const stroke = this.#stroke;
        this.#stroke = null;
        this.#dragging = false;
        if (stroke) onStroke(stroke);
      });
    }
    stage.addEventListener("pointerleave", () => ($("ring").hidden = true));
    stage.addEventListener("contextmenu", (event) => event.preventDefault());
    const onWheel = (event) => {
      event.preventDefault();
      this.zoom(Math.exp(-ZOOM_PER_WHEEL_PIXEL * event.deltaY), this.#placeOf(event));
    };
    stage.addEventListener("wheel", onWheel, { passive: false });
    new ResizeObserver(() => this.zoom(this.#fitted ? 0 : 1)).observe(stage);
  }

  get busy() {
    return Boolean(this.#stroke) || this.#dragging;
  }

  get zoomed() {
    return !this.#fitted;
  }

  holdSpace(held) {
    this.#holdsSpace = held;
    $("stage").classList.toggle("moving", held);
  }

  open(width, height) {
    [this.#width, this.#height] = [width, height];
    const shrinking = Math.min(1, Math.sqrt(MOST_CANVAS_PIXELS / width / height));
    Object.assign($("marks"), { width: Math.ceil(width * shrinking), height: Math.ceil(height * shrinking) });
    this.fit();
  }

  // `saved` is a picture of the marks on the disk, and `waiting` are the strokes that it lacks.
  showMarks(saved, waiting) {
    const context = this.#context();
    context.clearRect(0, 0, this.#width, this.#height);
    context.imageSmoothingEnabled = false;
    if (saved) context.drawImage(saved, 0, 0, this.#width, this.#height);
    for (const stroke of [...waiting, this.#stroke]) if (stroke) this.#draw(stroke);
  }

  fit() {
    this.zoom(0);
  }

  // The point `around` stays where it is, as far as the image then still fills the stage.
  zoom(factor, around = this.#pointer) {
    const { scale, x, y } = this.#view;
    const [left, top] = around ?? [$("stage").clientWidth / 2, $("stage").clientHeight / 2];
    const next = Math.max(this.#fittingScale(), Math.min(LARGEST_PIXEL, scale * factor));
    this.#place(next, left - ((left - x) * next) / scale, top - ((top - y) * next) / scale);
  }

  showRing() {
    const [left, top] = this.#pointer ?? [0, 0];
    const side = `${Math.max(this.diameter, this.#view.scale)}px`;
    Object.assign($("ring").style, { left: `${left}px`, top: `${top}px`, width: side, height: side });
  }

  #move(pointer) {
    const { scale, x, y } = this.#view;
    if (this.#dragging) this.#place(scale, x + pointer[0] - this.#pointer[0], y + pointer[1] - this.#pointer[1]);
    this.#pointer = pointer;
    $("ring").hidden = false;
    this.showRing();
    if (!this.#stroke) return;
    this.#stroke.points.push(this.#inImage(pointer));
    this.#draw({ ...this.#stroke, points: this.#stroke.points.slice(-2) });
  }

  #fittingScale() {
    return Math.min($("stage").clientWidth / this.#width, $("stage").clientHeight / this.#height) || 1;
  }

  #place(scale, x, y) {
    const within = (start, room) => (room >= 0 ? room / 2 : Math.min(0, Math.max(room, start)));
    const [width, height] = [this.#width * scale, this.#height * scale];
    [x, y] = [within(x, $("stage").clientWidth - width), within(y, $("stage").clientHeight - height)];
    this.#view = { scale, x, y };
    this.#fitted = scale <= this.#fittingScale();
    Object.assign($("sheet").style, { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` });
    $("sheet").classList.toggle("magnified", scale >= CRISP_PIXEL);
    $("zoom").setAttribute("aria-pressed", this.zoomed);
  }

  #placeOf(event) {
    const box = $("stage").getBoundingClientRect();
    return [event.clientX - box.left, event.clientY - box.top];
  }

  #inImage([left, top]) {
    const { scale, x, y } = this.#view;
    return [left - x, top - y].map((offset) => Math.round((10 * offset) / scale) / 10);
  }

  #context() {
    const canvas = $("marks");
    const context = canvas.getContext("2d");
    context.setTransform(canvas.width / this.#width, 0, 0, canvas.height / this.#height, 0, 0);
    context.globalCompositeOperation = "source-over";
    return context;
  }

  // Without a colour it erases.
  #draw({ colour, radius, points }) {
    const context = this.#context();
    Object.assign(context, { lineWidth: 2 * radius, lineCap: "round", lineJoin: "round", strokeStyle: colour ?? "#000" });
    if (!colour) context.globalCompositeOperation = "destination-out";
    context.beginPath();
    context.moveTo(points[0][0] - 0.01, points[0][1]); // a line of no length is not drawn
    for (const point of points) context.lineTo(...point);
    context.stroke();
  }
}
