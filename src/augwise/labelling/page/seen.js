// What has been on screen long enough to see. A double click, or a key that bounces, must not label what comes next.

const IMAGE_MS = 250; // about the quickest that anyone can answer a picture, so no real answer is lost
const CARD_MS = 600; // longer than the slowest double click, and far shorter than a look over a grid
const VISIBLE_SHARE = 0.6; // of a card, for it to count as on screen

// One thing on screen, such as the large image.
export class Sight {
  #seenAt = Infinity;
  #timer = null;

  constructor(onSeen, delay = IMAGE_MS) {
    Object.assign(this, { onSeen, delay });
  }

  get waiting() {
    return this.#timer !== null;
  }

  start() {
    if (this.waiting || this.#seenAt < Infinity || document.hidden) return;
    const seenAt = (this.#seenAt = performance.now() + this.delay);
    const finish = () => {
      if (performance.now() < seenAt) return (this.#timer = setTimeout(finish, 1)); // a timer may fire early
      this.#timer = null;
      this.onSeen();
    };
    this.#timer = setTimeout(finish, this.delay);
  }

  reset() {
    clearTimeout(this.#timer);
    this.#timer = null;
    this.#seenAt = Infinity;
  }

  // An event counts by when it happened, which on a busy machine is well before it is handled.
  seen(event) {
    return this.#seenAt <= (event?.timeStamp ?? performance.now());
  }
}

// The cards of a list. Each is seen once its picture has loaded and has stayed in view.
export class CardSights {
  #sights = new Map();
  #inView = new Set();
  #observer;

  constructor(onChange) {
    this.onChange = onChange;
    this.#observer = new IntersectionObserver((entries) => this.#moved(entries), { threshold: VISIBLE_SHARE });
    document.addEventListener("visibilitychange", () => this.#update());
  }

  clear() {
    this.#observer.disconnect();
    for (const sight of this.#sights.values()) sight.reset();
    this.#sights.clear();
    this.#inView.clear();
  }

  watch(picture) {
    this.#sights.set(picture, new Sight(this.onChange, CARD_MS));
    this.#observer.observe(picture);
    picture.onload = picture.onerror = () => this.#update();
  }

  seen(picture, event) {
    return this.#sights.get(picture).seen(event);
  }

  // Something is seen, and nothing in view is still loading or has only just appeared.
  settled(event) {
    const pending = (picture) => !this.seen(picture, event) && (!picture.complete || picture.naturalWidth > 0);
    return ![...this.#inView].some(pending) && [...this.#sights.keys()].some((picture) => this.seen(picture, event));
  }

  #moved(entries) {
    for (const { target, intersectionRatio } of entries.filter((entry) => this.#sights.has(entry.target))) {
      if (intersectionRatio >= VISIBLE_SHARE) this.#inView.add(target);
      else this.#inView.delete(target);
    }
    this.#update();
  }

  #update() {
    for (const [picture, sight] of this.#sights) {
      const showing = this.#inView.has(picture) && picture.complete && picture.naturalWidth > 0 && !document.hidden;
      if (showing) sight.start();
      else if (sight.waiting) sight.reset();
    }
    this.onChange();
  }
}
