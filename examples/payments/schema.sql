CREATE TABLE payments (
    id         bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    payment_no text NOT NULL CONSTRAINT payments_one_per_number UNIQUE,
    cents      bigint NOT NULL,
    status     text NOT NULL DEFAULT 'PENDING'
);

CREATE TABLE accounts (
    id      text PRIMARY KEY,
    balance bigint NOT NULL,
    version bigint NOT NULL DEFAULT 0, -- grows with every change of the balance
    fence   bigint NOT NULL DEFAULT 0  -- of the latest holder of the account's lock
);

-- No index stops a duplicate here: the record in the same transaction does.
CREATE TABLE transfers (
    id           bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
    from_account text NOT NULL REFERENCES accounts,
    to_account   text NOT NULL REFERENCES accounts,
    cents        bigint NOT NULL
);
