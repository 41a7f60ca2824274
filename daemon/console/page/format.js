// Figures as text. Times are in UTC, as in the log.

export const number = (value) => value.toLocaleString("en", { maximumFractionDigits: 2 });

export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;

export const moment = (text) => new Date(text).toISOString().slice(0, 19).replace("T", " ");

export function bytes(count) {
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  return `${+(count / 1024 ** power).toFixed(1)} ${["B", "KiB", "MiB", "GiB", "TiB"][power]}`;
}

export function duration(seconds) {
  const minutes = Math.floor(seconds / 60);
  if (seconds < 1) return `${Math.floor(seconds * 1000)} ms`;
  if (minutes < 1) return `${Math.floor(seconds * 10) / 10} s`;
  if (minutes < 60) return `${minutes} min ${Math.floor(seconds % 60)} s`;
  return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
}
