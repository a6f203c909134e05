export function minutes(message: string): number {
  const amount = Number(message.match(/\d+/)?.[0] ?? 0);
  return amount;
}
