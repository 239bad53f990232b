// What the reader has chosen. It lives in the address, so a reload, Back and a shared link all keep it.

const USUAL = { pod: "", window: "0", sort: "Pod", down: "", filter: "", request: "", errors: "" };
const WINDOWS = ["0", "60", "300", "900", "3600"];

export function chosen() {
  const given = new URLSearchParams(location.hash.slice(1));
  const choice = Object.fromEntries(Object.entries(USUAL).map(([name, usual]) => [name, given.get(name) ?? usual]));
  return WINDOWS.includes(choice.window) ? choice : { ...choice, window: USUAL.window };
}

export function linkTo(changes) {
  const unusual = Object.entries({ ...chosen(), ...changes }).filter(([name, value]) => value !== USUAL[name]);
  return `#${new URLSearchParams(unusual)}`;
}

// The part of the choice that the cluster's answer depends on.
export function query() {
  const { window, pod, request, errors } = chosen();
  const idStart = request.trim().replace(/(…|\.\.\.)$/, ""); // as the list shortens an id
  return String(new URLSearchParams({ window, pod, request: idStart, errors: errors ? 1 : 0 }));
}
