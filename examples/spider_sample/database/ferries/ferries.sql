CREATE TABLE ship (ship_id INTEGER PRIMARY KEY, name TEXT, capacity INTEGER, built INTEGER);
CREATE TABLE port (port_id INTEGER PRIMARY KEY, name TEXT, region TEXT);
CREATE TABLE trip (
    trip_id INTEGER PRIMARY KEY, ship_id INTEGER REFERENCES ship (ship_id),
    port_id INTEGER REFERENCES port (port_id), passengers INTEGER, fare REAL
);

INSERT INTO ship VALUES
    (1, 'Puffin', 120, 1998), (2, 'Gannet', 450, 2012), (3, 'Tern', 80, 2005),
    (4, 'Fulmar', 300, 2019);
INSERT INTO port VALUES
    (1, 'Stonehaven', 'North'), (2, 'Saltby', 'South'), (3, 'Gull Point', 'North'),
    (4, 'Westness', 'West'), (5, 'Long Sand', 'South'), (6, 'Cold Bay', 'North');
INSERT INTO trip VALUES
    (1, 1, 1, 96, 12.5), (2, 2, 2, 410, 30.0), (3, 2, 1, 275, 27.5), (4, 3, 3, 44, 8.0),
    (5, 1, 3, 118, 12.5), (6, 2, 4, 390, 35.0), (7, 3, 1, 61, 9.5), (8, 2, 2, 198, 30.0),
    (9, 1, 5, 73, 14.0);
