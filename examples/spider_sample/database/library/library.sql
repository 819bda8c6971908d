CREATE TABLE author (author_id INTEGER PRIMARY KEY, name TEXT, country TEXT, birth_year INTEGER);
CREATE TABLE book (
    book_id INTEGER PRIMARY KEY, title TEXT, author_id INTEGER REFERENCES author (author_id),
    year INTEGER, pages INTEGER
);
CREATE TABLE loan (
    loan_id INTEGER PRIMARY KEY, book_id INTEGER REFERENCES book (book_id), branch TEXT, days INTEGER
);

INSERT INTO author VALUES
    (1, 'Jane Austen', 'England', 1775),
    (2, 'Jules Verne', 'France', 1828),
    (3, 'Mary Shelley', 'England', 1797),
    (4, 'Victor Hugo', 'France', 1802),
    (5, 'Leo Tolstoy', 'Russia', 1828);
INSERT INTO book VALUES
    (1, 'Emma', 1, 1815, 474),
    (2, 'Persuasion', 1, 1817, 249),
    (3, 'Around the World in Eighty Days', 2, 1872, 252),
    (4, 'Frankenstein', 3, 1818, 280),
    (5, 'Ninety-Three', 4, 1874, 392),
    (6, 'War and Peace', 5, 1869, 1225),
    (7, 'Mansfield Park', 1, 1814, 507);
INSERT INTO loan VALUES
    (1, 1, 'Central', 14), (2, 4, 'Central', 7), (3, 4, 'Harbour', 21), (4, 3, 'Hillside', 10),
    (5, 6, 'Central', 42), (6, 4, 'Hillside', 5), (7, 1, 'Harbour', 12), (8, 2, 'Central', 9);
