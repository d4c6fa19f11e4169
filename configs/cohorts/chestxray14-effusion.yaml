# NIH ChestX-ray14, with one finding and a random split by patient, for docs/paper.md:
#
#   trajdist pack NIH/Data_Entry_2017_v2020.csv --config configs/cohorts/chestxray14-effusion.yaml \
#       --out cohorts/effusion
#
# This file has been run on the published table.
patient: Patient ID
time: "Follow-up #" # the order of the visits; there are no dates
extract: Image Index=(?P<image>.+)\.png # without the extension, JPEG copies match too
label: Finding Labels
finding: Effusion
keep: [Patient Age, Patient Gender]
size: 112
