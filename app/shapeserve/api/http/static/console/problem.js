/** A failure that the user can act on: the server's refusal, or a mistake in a form. */
export class Problem extends Error {
  constructor(message, { hint, code, status, inputs, differences } = {}) {
    super(message);
    Object.assign(this, { hint, code, status, inputs, differences });
  }

  get isAboutAccess() {
    return this.status === 401 || this.status === 403;
  }
}

export function insist(condition, message, hint) {
  if (!condition) throw new Problem(message, { hint });
}
